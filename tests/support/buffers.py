"""Drawing from buffers, and saving their states."""

import io

import torch


def take(buffer, count):
    batches = []
    for _ in range(count):
        batches.append(buffer.sample())
        if "priority_weight" in batches[-1]:
            buffer.update_priority(batches[-1]["index"], batches[-1]["next", "reward"])
    return torch.cat(batches)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
