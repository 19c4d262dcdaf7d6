"""Finds the roles in the layouts that T-Fixup knows, and adds the user's own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from halfstep.torch.arguments import kind_of

STACKS = ("encoder", "decoder")
LAYER_ROLES = (
    *("query", "key", "value", "qkv", "attention_output", "attention"),
    *("mlp_input", "mlp_output"),
)
_PLAIN_ROLES = ("output_projection", "norm", "keep")
ROLES = {*_PLAIN_ROLES, *(f"{s}.{r}" for s in STACKS for r in (*LAYER_ROLES, "embedding"))}

_TORCH_LAYER = {
    "self_attn": "attention",
    "multihead_attn": "attention",
    "linear1": "mlp_input",
    "linear2": "mlp_output",
}
# Hugging Face's Marian and BART took their names from fairseq.
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "out": "attention_output"}
_SELF_ATTENTION = {f"self_attn.{short}_proj": role for short, role in _PROJECTIONS.items()}
_CROSS_ATTENTION = {f"encoder_attn.{short}_proj": role for short, role in _PROJECTIONS.items()}
_FAIRSEQ_LAYER = {**_SELF_ATTENTION, "fc1": "mlp_input", "fc2": "mlp_output"}


@dataclass
class Layout:
    """Roles by module or parameter name, such as "encoder.query"."""

    modules: dict[str, nn.Module]
    roles: dict[str, str] = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)  # the ones that were recognised

    def named(self, role: str) -> list[str]:
        return [name for name, its_role in self.roles.items() if its_role == role]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def some(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    listed = [repr(name) for name in names]
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def find_layout(model: nn.Module, roles: Mapping[str, str] | None) -> Layout:
    if not isinstance(model, nn.Module):
        raise TypeError(f"T-Fixup needs a torch.nn.Module, not {kind_of(model)}. Pass the model.")
    layout = Layout(dict(model.named_modules(remove_duplicate=False)))
    for name, module in layout.modules.items():
        if _is_norm(module):
            layout.roles[name] = "norm"
        elif isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
            stack = "encoder" if isinstance(module, nn.TransformerEncoderLayer) else "decoder"
            _add_layer(layout, name, stack, _TORCH_LAYER)
        elif _is_fairseq_layer(layout, name):
            _add_fairseq_layer(layout, name)
    names = [*layout.modules, *dict(model.named_parameters(remove_duplicate=False))]
    for pattern, role in (roles or {}).items():
        _add_pattern(layout, pattern, role, names if role == "keep" else layout.modules)
    if not any(role.endswith(".mlp_output") for role in layout.roles.values()):
        raise ValueError(
            f"T-Fixup finds no layer that it knows in this {type(model).__name__}, and will not "
            "guess. It knows torch.nn.Transformer, fairseq, Marian and BART. For another model "
            'give every module its role: roles={"blocks.*.mlp.down": "encoder.mlp_output", ...}.'
        )
    return layout


def _is_norm(module: nn.Module) -> bool:
    # By name, since apex's and Hugging Face's do not derive from PyTorch's.
    return any(kind.__name__.endswith(("LayerNorm", "RMSNorm")) for kind in type(module).__mro__)


def _is_fairseq_layer(layout: Layout, name: str) -> bool:
    if not all(join(name, part) in layout.modules for part in _FAIRSEQ_LAYER):
        return False
    # Other Hugging Face models use these names but embed differently.
    config = getattr(layout.modules[parent(parent(name))], "config", None)
    return getattr(config, "model_type", "bart") in ("bart", "marian")


def _add_layer(layout: Layout, name: str, stack: str, parts: Mapping[str, str]) -> None:
    layout.layers.append(name)
    for part, role in parts.items():
        if join(name, part) in layout.modules:
            layout.roles[join(name, part)] = f"{stack}.{role}"


def _add_fairseq_layer(layout: Layout, name: str) -> None:
    layer = layout.modules[name]
    stack = "decoder" if hasattr(layer, "encoder_attn") else "encoder"
    _add_layer(layout, name, stack, {**_FAIRSEQ_LAYER, **_CROSS_ATTENTION})
    if hasattr(layer, "can_use_fastpath"):  # fairseq 0.12 keeps copies for its fused layer
        for copy, _ in layer.named_parameters(prefix=name, recurse=False):
            layout.roles[copy] = "keep"
    owner = parent(parent(name))
    for part, role in (
        (join(owner, "embed_tokens"), f"{stack}.embedding"),
        (join(owner, "output_projection"), "output_projection"),
        (join(parent(parent(owner)), "lm_head"), "output_projection"),
    ):
        if part in layout.modules:
            layout.roles[part] = role


def _add_pattern(layout: Layout, pattern: str, role: str, names: Iterable[str]) -> None:
    if role not in ROLES:
        raise ValueError(
            f"roles[{pattern!r}] is {role!r}. Use {', '.join(_PLAIN_ROLES)}, or 'encoder.' or "
            f"'decoder.' followed by embedding, {', '.join(LAYER_ROLES)}."
        )
    matches = [name for name in names if fnmatchcase(name, pattern)]
    if not matches:
        raise ValueError(
            f"roles[{pattern!r}] matches nothing. Use the names of model.named_modules()."
        )
    layout.roles.update(dict.fromkeys(matches, role))
