"""What each engine is installed as."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Packages:
    """What an engine adds to an entry's own pins."""

    #: The package whose version names a cell.
    package: str
    #: The requirements of every environment of the engine.
    requires: tuple[str, ...]
    #: More requirements, which are left out where no check needs the model's weights.
    with_weights: tuple[str, ...] = ()
    #: The index's builds of these are for the same major release of CUDA as its torch.
    cuda_wheels: tuple[str, ...] = ()
