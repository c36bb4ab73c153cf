"""All that an algorithm is written with, and the built-in ones, which import nothing else from rlhub.

Subclass `Algorithm`, and pass the class to `rlhub.train`. docs/own-algorithm.md shows how.
"""

from rlhub.dataset.dataset import Dataset
from rlhub.training.algorithm import Algorithm, Metrics, ParamGroup, PolicyInput, State
from rlhub.training.batch import Batch
from rlhub.training.config import Config, Count, Fraction, Natural, NotNegative, Positive, Sizes, ValueConfig
from rlhub.training.io_spec import ObsActionSpec
from rlhub.training.networks.actors import Actor, GaussianActor, SquashedGaussianActor
from rlhub.training.networks.encoders import Encoder
from rlhub.training.networks.mlp import Critic, FanIn, Network, Orthogonal
from rlhub.training.noise import Noise
from rlhub.training.preprocess import best_episodes
from rlhub.training.registry import register

# isort: split
# These come last, because they import the names above from here.
from rlhub.algorithms.bc import BC
from rlhub.algorithms.cql import CQL
from rlhub.algorithms.discrete_cql import DiscreteCQL
from rlhub.algorithms.iql import IQL
from rlhub.algorithms.rebrac import ReBRAC
from rlhub.algorithms.td3_bc import TD3BC

__all__ = [
    "BC",
    "CQL",
    "IQL",
    "TD3BC",
    "Actor",
    "Algorithm",
    "Batch",
    "Config",
    "Count",
    "Critic",
    "Dataset",
    "DiscreteCQL",
    "Encoder",
    "FanIn",
    "Fraction",
    "GaussianActor",
    "Metrics",
    "Natural",
    "Network",
    "Noise",
    "NotNegative",
    "ObsActionSpec",
    "Orthogonal",
    "ParamGroup",
    "PolicyInput",
    "Positive",
    "ReBRAC",
    "Sizes",
    "SquashedGaussianActor",
    "State",
    "ValueConfig",
    "best_episodes",
    "register",
]
