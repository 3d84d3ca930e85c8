"""The model and training of Chan et al. 2022: a ResNet and 12 layers on full-size Omniglot.

    emergent-icl train --config=paper --workdir=runs/paper

Its 500,000 steps need an accelerator; docs/performance.md gives the cost of one on a CPU.
"""

from ml_collections import ConfigDict

from emergent_icl import settings


def get_config() -> ConfigDict:
    return settings.defaults()
