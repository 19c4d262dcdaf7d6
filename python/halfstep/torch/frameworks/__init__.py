"""Fitting halfstep's step into a training framework. None is imported until it is used."""

from typing import TypeVar

from halfstep.torch.arguments import kind_of

T = TypeVar("T")


def adapt(host: T) -> T:
    """Makes a framework scale, clip and skip through halfstep, and returns it.

    Args:
        host: a Hugging Face `Trainer`, an accelerate `Accelerator` or a Lightning `Trainer`,
            or an instance of a subclass, before it has been given to training.
    """
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(host).__mro__}
    if ("transformers", "Trainer") in bases:
        from halfstep.torch.frameworks.huggingface import adapt_trainer

        adapt_trainer(host)
    elif ("accelerate", "Accelerator") in bases:
        from halfstep.torch.frameworks.accelerator import adapt_accelerator

        adapt_accelerator(host)
    elif bases & {("lightning", "Trainer"), ("pytorch_lightning", "Trainer")}:
        from halfstep.torch.frameworks.lightning import adapt_lightning

        adapt_lightning(host)
    else:
        raise TypeError(
            f"hs.adapt got {kind_of(host)}. Pass a Hugging Face Trainer, an accelerate "
            "Accelerator or a Lightning Trainer."
        )
    return host
