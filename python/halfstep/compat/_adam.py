"""What the drop-ins for apex's and DeepSpeed's Adam share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from halfstep import _structs
from halfstep.torch.groups import Settings
from halfstep.torch.optimizer import Optimizer


class SwitchableAdam(Optimizer):
    """Adam whose kind of weight decay is an attribute, which checkpoints do not hold."""

    _rule = "adam"
    _flags: ClassVar[Mapping[int, tuple[str, bool]]] = {
        _structs.NO_BIAS_CORRECTION: ("bias_correction", False)
    }
    _attributes: ClassVar[tuple[str, ...]]  # that a copy or a pickle keeps
    adam_w_mode: int

    def _start(self) -> None:
        super()._start()
        # The originals leave loss scaling to their caller.
        self._warned_unscaled = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._attributes}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._refuse_amsgrad(param_group.get("amsgrad", False))
        super().add_param_group(param_group)

    def _refuse_amsgrad(self, amsgrad: bool) -> None:
        if amsgrad:
            raise RuntimeError(
                f"{type(self).__name__} does not support the AMSGrad variant. "
                "Use halfstep.torch.AdamW(amsgrad=True)."
            )

    def _settings(self, group: Mapping[str, Any], index: int) -> Settings:
        settings = super()._settings(group, index)
        if self.adam_w_mode:
            settings.group.options |= _structs.DECOUPLED_DECAY
        return settings
