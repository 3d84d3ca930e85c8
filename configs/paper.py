"""The model and training of Chan et al. 2022: a ResNet and 12 layers on full-size Omniglot.

    emergent-icl train --config=paper --workdir=runs/paper

`icl/accuracy` leaves chance near step 12,000, which takes two CPU cores under an hour, and all
500,000 steps about a day. `emergent_icl.pretrained("paper")` has trained weights.
"""

from ml_collections import ConfigDict

from emergent_icl import settings


def get_config() -> ConfigDict:
    return settings.defaults()
