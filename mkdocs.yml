site_name: rlhub
site_description: Offline-RL datasets with one line, fast batches and a trainer
strict: true
use_directory_urls: false # So that the site also opens from disk.

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/docs_hooks.py]

markdown_extensions:
  - admonition
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is read, not imported. Lazy names are found through the imports under TYPE_CHECKING.
          paths: [.]
          options:
            allow_inspection: false
            docstring_style: google
            # Signatures give the types, and a result's description may take several lines.
            docstring_options: { warnings: false, returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            extensions: [scripts/docs_doctests.py]
            filters: ["!^_", "^__(call|getitem|init|iter|len)__$"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            line_length: 80

nav:
  - Home: index.md
  - Quick start: quickstart.md
  - Concepts: concepts.md
  - Moving over: moving-over.md
  - Tutorials:
      - From logged decisions to a policy: tutorials/logged-decisions.md
      - Your own PyTorch loop: tutorials/pytorch.md
      - Lightning: tutorials/lightning.md
      - JAX: tutorials/jax.md
      - Weights & Biases: tutorials/wandb.md
      - Deploying through ONNX: tutorials/onnx.md
      - Reproducing a benchmark number: tutorials/benchmark.md
      - Robot imitation with chunks: tutorials/chunks.md
      - Your own algorithm: own-algorithm.md
  - Data:
      - Catalogue: catalogue.md
      - Downloads: downloads.md
      - Video: video.md
      - Streaming: streaming.md
      - Your own data: own-data.md
      - Checking and looking: checking.md
      - Sampling, views and values: sampling.md
      - Sharing, pinning and CI: sharing.md
      - Formats:
          - All formats: formats.md
          - Gen-DGRL, D4RL and d3rlpy: formats/gendgrl_d4rl_d3rlpy.md
          - Minari: formats/minari.md
          - LeRobot: formats/lerobot.md
          - RLDS and Open X: formats/rlds.md
          - RL Unplugged: formats/rl_unplugged.md
          - Atari DQN replay: formats/dopamine.md
          - robomimic and ManiSkill: formats/robomimic.md
          - RoboSet: formats/roboset.md
          - Zarr: formats/zarr.md
          - V-D4RL and ExORL: formats/vd4rl.md
          - OGBench: formats/ogbench.md
          - TorchRL: formats/torchrl.md
          - RLlib: formats/rllib.md
          - Named arrays: formats/arrays.md
          - Pickles and replay buffers: formats/pickle.md
          - Folders and ALOHA: formats/folders.md
          - Tables: formats/table.md
          - Hugging Face datasets: formats/huggingface.md
          - DSRL and NeoRL-2: formats/dsrl_neorl2.md
  - Training:
      - Training: training.md
      - Algorithms: algorithms.md
      - Simulators: simulators.md
      - Using a policy: policies.md
      - Off-policy evaluation: off-policy-evaluation.md
      - Sweeps: sweeps.md
      - GPUs: gpu.md
  - Reference:
      - rlhub: reference/rlhub.md
      - rlhub.algorithms: reference/algorithms.md
      - rlhub.samplers: reference/samplers.md
      - rlhub.values: reference/values.md
      - rlhub.plugin: reference/plugin.md
      - rlhub.errors: reference/errors.md
      - Command line: reference/cli.md
      - Store format: store-format.md
      - Performance: performance.md
      - Safety: safety.md
  - Project:
      - Architecture: architecture.md
      - Plug-ins: plugins.md
      - Contributing: contributing.md
