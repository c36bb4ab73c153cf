"""The source imports only what pyproject.toml declares, and each internal name of another library has a guard here."""

import ast
import json
import re
import sys
import tomllib
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tensordict import TensorDict
from torch.autograd import forward_ad
from torch.distributions import Distribution
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data._utils import fetch

import rlhub
from rlhub.core.numba_kernels import copy_bytes, load_word, move_bytes, prefetch, trailing_zeros

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SOURCES = [path for folder in ("rlhub", "converters", "datasets_registry") for path in (ROOT / folder).rglob("*.py")]
TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in SOURCES}

# These are spelt out, since an extra that is not installed cannot be asked for its modules.
PACKAGE_OF_MODULE = {
    "cv2": "opencv-python",
    "google": "protobuf",
    "lance": "pylance",
    "PIL": "pillow",
    "yaml": "pyyaml",
}
# Torch brings the Triton that suits it, and rlhub does without where there is none.
BROUGHT_BY_TORCH = {"triton"}
# It is imported only for a DataFrame, whose maker has it.
BROUGHT_BY_THE_CALLER = {"pandas"}


def packages_of(requirements):
    return {canonicalize_name(Requirement(text).name) for text in requirements}


def imported_modules(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [node.module]
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "import_extra":
        return [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
    return []


def test_every_imported_package_is_declared():
    extras = [texts for name, texts in PROJECT["optional-dependencies"].items() if name not in ("test", "lint")]
    declared = packages_of(PROJECT["dependencies"]).union(*map(packages_of, extras), {"rlhub"})
    declared |= BROUGHT_BY_TORCH | BROUGHT_BY_THE_CALLER
    undeclared = {
        f"{path} imports {module}"
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        for module in (name.partition(".")[0] for name in imported_modules(node))
        if module not in sys.stdlib_module_names
        and canonicalize_name(PACKAGE_OF_MODULE.get(module, module)) not in declared
    }
    assert not undeclared


def test_every_core_dependency_has_a_floor_that_check_versions_can_pin():
    assert [text for text in PROJECT["dependencies"] if not re.fullmatch("[a-z0-9-]+>=[0-9.]+", text)] == []


@pytest.mark.parametrize(
    "wanted",
    [
        pytest.param({"gymnasium": "1.0.0"}, id="d3rlpy 2.8.1"),
        pytest.param(
            {"av": "15.1.0", "huggingface-hub": "0.35.3", "numpy": "2.2.6", "packaging": "25.0", "torch": "2.10.0"},
            id="lerobot 0.4.4",
        ),
    ],
)
def test_the_floors_admit_the_newest_versions_that_a_peer_allows(wanted):
    requirements = map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["video"]])
    ranges = {requirement.name: requirement.specifier for requirement in requirements}
    assert [name for name, version in wanted.items() if version not in ranges[name]] == []


def internal_names(tree):
    """The names with a leading underscore that a module reaches through its imports of other libraries."""
    foreign = {"aten"}  # The usual short name of torch.ops.aten.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for module in imported_modules(node):
                if module.partition(".")[0] not in (*sys.stdlib_module_names, "rlhub"):
                    foreign |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
                    yield from re.findall(r"\b_[A-Za-z]\w*", " ".join([module, *(a.name for a in node.names)]))
    for node in ast.walk(tree):
        is_internal = isinstance(node, ast.Attribute) and re.match("_[A-Za-z]", node.attr)
        if is_internal and ast.unparse(node).partition(".")[0] in foreign:
            yield node.attr


def test_every_internal_name_of_another_library_has_a_guard_in_this_file():
    own = ast.parse(Path(__file__).read_bytes())
    guarded = {node.attr for node in ast.walk(own) if isinstance(node, ast.Attribute)}
    used = {(path, name) for path, tree in TREES.items() for name in internal_names(tree)}
    assert "_new_unsafe" in {name for _, name in used}, "the search finds nothing"
    assert {(path, name) for path, name in used if name not in guarded} == set()


def seen_inside(transform, probe):
    """What `probe` says of the argument of a function that runs under `transform`."""
    seen = []

    def function(tensor):
        seen.append(probe(tensor))
        return tensor + 1

    transform(function, torch.ones(2))
    return seen[0]


def under_vmap(function, tensor):
    torch.vmap(function)(tensor)


def under_jit_trace(function, tensor):
    torch.jit.trace(function, tensor, check_trace=False)


def under_make_fx(function, tensor):
    make_fx(function)(tensor)


def under_dual_level(function, tensor):
    with forward_ad.dual_level():
        function(tensor)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    ("transform", "probe"),
    [
        pytest.param(under_vmap, lambda _: torch._C._are_functorch_transforms_active(), id="functorch_transforms"),
        pytest.param(under_vmap, lambda tensor: not torch._C._has_storage(tensor), id="has_storage"),
        pytest.param(under_jit_trace, lambda _: torch._C._is_tracing(), id="is_tracing"),
        pytest.param(under_make_fx, lambda _: torch._C._len_torch_dispatch_stack() > 0, id="dispatch_stack"),
        pytest.param(under_dual_level, lambda _: forward_ad._current_level >= 0, id="current_level"),
    ],
)
def test_torch_tells_when_a_transform_is_active(transform, probe):
    assert not probe(torch.ones(2))
    assert seen_inside(transform, probe)


def test_torch_foreach_operations_match_those_on_one_tensor():
    first, second = torch.tensor([1.0, 4.0]), torch.tensor([2.0, 8.0])
    assert torch._foreach_add([first], 1)[0].tolist() == [2, 5]
    assert torch._foreach_mul([first], torch.tensor(2.0))[0].tolist() == [2, 8]
    assert torch._foreach_div([first], [second])[0].tolist() == [0.5, 0.5]
    assert torch._foreach_sqrt([first])[0].tolist() == [1, 2]
    torch._foreach_lerp_([first], [second], 0.5)
    assert first.tolist() == [1.5, 6]
    torch._foreach_mul_([first], 2)
    assert first.tolist() == [3, 12]
    torch._foreach_sub_([first], [second])
    assert first.tolist() == [1, 4]
    torch._foreach_addcmul_([first], [second], [second], 0.5)
    assert first.tolist() == [3, 36]


def test_torch_traces_a_reshape_that_copies_as_unsafe_view():
    traced = make_fx(lambda tensor: tensor.t().reshape(-1))(torch.ones(2, 3))
    assert torch.ops.aten._unsafe_view.default in [node.target for node in traced.graph.nodes]


def test_torch_distributions_keep_their_default_in_validate_args(monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)
    Distribution.set_default_validate_args(False)
    assert Distribution._validate_args is False


def test_torch_collates_by_the_table_in_its_utils(monkeypatch):
    monkeypatch.setitem(torch.utils.data._utils.collate.default_collate_fn_map, range, lambda batch, **_: len(batch))
    assert torch.utils.data.default_collate([range(1), range(5)]) == 2


def test_tensordict_new_unsafe_builds_what_the_constructor_does():
    size, device = torch.Size([2]), torch.device("cpu")
    inner = TensorDict._new_unsafe({"reward": torch.ones(2, 1)}, size, device, nested=False)
    batch = TensorDict._new_unsafe({"next": inner}, size, device, nested=False)
    expected = TensorDict({"next": {"reward": torch.ones(2, 1)}}, size, device)
    assert repr(batch) == repr(expected)
    assert (batch[0] == expected[0]).all()


def test_tensordict_names_its_class_in_meta_json_as_a_store_does(tmp_path):
    TensorDict({"reward": torch.ones(2)}, [2]).memmap_(tmp_path / "theirs")
    store = rlhub.load_dataset("pendulum-mixed", max_episodes=1).path
    ours, theirs = (json.loads((folder / "meta.json").read_text()) for folder in (store, tmp_path / "theirs"))
    assert ours["_type"] == theirs["_type"]


def test_numba_cgutils_and_llvmlite_emit_the_kernels_instructions():
    @numba.njit
    def copy(to, source):
        prefetch(source.ctypes.data)
        copy_bytes(to.ctypes.data, source.ctypes.data, 3)
        move_bytes(to.ctypes.data + 2, to.ctypes.data, 3)
        return trailing_zeros(load_word(to.ctypes.data + 1))

    to = np.zeros(9, np.uint8)
    assert copy(to, np.array([1, 2, 3, 4], np.uint8)) == 1
    assert to[:6].tolist() == [1, 2, 1, 2, 3, 0]


def test_huggingface_hub_build_hf_headers_sends_the_users_token(monkeypatch):
    # The client reads its settings once, on import, which must come after conftest.py has turned its telemetry off.
    from huggingface_hub.utils import build_hf_headers

    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    assert build_hf_headers(library_name="rlhub")["authorization"] == "Bearer hf_made_up"


def test_torchrl_storage_asks_for_no_more_than_empty():
    storages = pytest.importorskip("torchrl.data.replay_buffers")
    from rlhub.dataset.torchrl import DatasetStorage

    assert callable(storages.Storage._empty)
    abstract = [name for name, member in vars(storages.Storage).items() if getattr(member, "__isabstractmethod__", 0)]
    assert set(abstract) <= set(vars(DatasetStorage))


def test_torch_converts_an_iterable_datasets_items_with_its_fetchers_collate_fn():
    fetcher = fetch._IterableDatasetFetcher(["item"], False, str.upper, False)
    assert fetcher.fetch(None) == "ITEM"
    fetcher = fetch._IterableDatasetFetcher(["item"], False, str.upper, False)
    fetcher.collate_fn = str.title
    assert fetcher.fetch(None) == "Item"
