"""What no `state_dict` holds: which parameters train, and which group of an optimizer each is in.

A joiner or a resumed job builds these as they were at step 0, and takes over the changes since.
A heal also carries the optimizers' live options, which a script's own functions may save stale.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ftrt.errors import StateMismatch

_AUDITS_KEPT = 4


class Structure:
    def __init__(self) -> None:
        self._modules: dict[str, nn.Module] = {}
        self._wrapping: list[dict[str, object]] = []
        self._optimizers: list[tuple[Any, int]] = []
        """Each with the number of groups that it came with."""
        self._trainable_at_start: dict[str, bool] | None = None
        self._loaded_groups: list[list[int]] = []
        """The ids of the parameters of each group that a load has added."""
        self._audits: dict[int, dict[str, str]] = {}
        """The optimizers' options at the last few audits, by step."""

    def add(self, key: str, owner: object) -> None:
        """Anything that is registered or wrapped. Only modules and optimizers matter here."""
        if isinstance(owner, nn.Module):
            self._modules[key] = owner
        elif isinstance(groups := getattr(owner, "param_groups", None), list) and all(
            known.param_groups is not groups for known, _ in self._optimizers
        ):
            self._optimizers.append((owner, len(groups)))

    def add_wrapped(self, module: nn.Module, options: dict[str, object]) -> None:
        """A model whose gradients are reduced, with the options that its collectives depend on."""
        self.add(f"ftrt.wrapped.{len(self._wrapping)}", module)
        self._wrapping.append(options)

    def mark_start(self) -> None:
        if self._trainable_at_start is None:
            self._trainable_at_start = {name: p.requires_grad for name, p in self._parameters()}

    def save_changes(self) -> dict[str, Any] | None:
        """Only changes, so that a job may resume with other layers frozen from the start."""
        parameters, start = list(self._parameters()), self._trainable_at_start or {}
        trainable = {
            name: p.requires_grad
            for name, p in parameters
            if start.get(name, p.requires_grad) != p.requires_grad
        }
        names = {id(parameter): name for name, parameter in parameters}
        groups = {
            index: [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
            for index, (optimizer, first_count) in enumerate(self._optimizers)
            if len(optimizer.param_groups) > first_count
        }
        return {"trainable": trainable, "groups": groups} if trainable or groups else None

    def load_changes(self, changes: dict[str, Any]) -> None:
        parameters = dict(self._parameters())
        self._set_trainable(changes["trainable"])
        for index, (optimizer, _) in enumerate(self._optimizers):
            for names in changes["groups"].get(index, [])[len(optimizer.param_groups) :]:
                if not all(name in parameters for name in names):
                    raise StateMismatch(
                        "the job has added a group to an optimizer, with parameters that are in no "
                        "module here: create them at the start, in a module that is in state="
                    )
                named = "param_names" in optimizer.param_groups[0]
                members = [
                    (name, parameters[name]) if named else parameters[name] for name in names
                ]
                optimizer.add_param_group({"params": members})  # its options come with the state
                self._loaded_groups.append([id(parameters[name]) for name in names])

    def claim_group(self, members: Iterable[Any]) -> bool:
        """Whether a load has added this group ahead of the script. It says so only once."""
        ids = [id(member[1] if isinstance(member, tuple) else member) for member in members]
        if found := ids in self._loaded_groups:
            self._loaded_groups.remove(ids)
        return found

    def save_for_heal(self) -> dict[str, Any]:
        """Replicas that train together must agree on all of this, changed or not."""
        frozen = [name for name, parameter in self._parameters() if not parameter.requires_grad]
        options = [
            {key: value for key, value in group.items() if _is_plain(value)}
            for _, group in self._live_groups()
        ]
        return {
            "wrapping": self._wrapping,
            "frozen": frozen,
            "options": options,
            "audits": self._audits,
        }

    def note_audit(self, step: int) -> None:
        self._audits[step] = {
            f"{place}[{key!r}]": _shown(value)
            for place, group in self._live_groups()
            for key, value in group.items()
            if _is_plain(value)
        }
        self._audits = dict(list(self._audits.items())[-_AUDITS_KEPT:])

    def differences_at_audit(self, theirs: dict[str, Any]) -> list[str]:
        """The options that differed from the donor's at the last audit that both remember."""
        if (step := max(self._audits.keys() & theirs["audits"].keys(), default=None)) is None:
            return []
        return [
            f"{place} at step {step} ({own}, not {other}), which a scheduler may set"
            for place, own in self._audits[step].items()
            if (other := theirs["audits"][step].get(place, own)) != own
        ]

    def load_from_heal(self, theirs: dict[str, Any]) -> None:
        if theirs["wrapping"] != self._wrapping:
            raise StateMismatch(
                f"the job's models are wrapped with {theirs['wrapping']}, but here with "
                f"{self._wrapping}"
            )
        frozen = set(theirs["frozen"])
        self._set_trainable({name: name not in frozen for name, _ in self._parameters()})

    def load_options(self, theirs: dict[str, Any]) -> list[str]:
        """Take over the donor's live learning rates and the like. Names those that differed."""
        groups, stale = self._live_groups(), []
        if len(groups) != len(theirs["options"]):
            return []
        for (place, group), options in zip(groups, theirs["options"], strict=True):
            for key, value in options.items():
                if key in group and (own := _shown(group[key])) != _shown(value):
                    stale.append(f"{place}[{key!r}] was {own}, not {_shown(value)}")
                    if isinstance(group[key], Tensor):  # a captured graph may read it
                        group[key].copy_(value)
                    else:
                        group[key] = value
        return stale

    def _live_groups(self) -> list[tuple[str, dict[str, Any]]]:
        optimizers: dict[int, Any] = {}
        for optimizer, _ in self._optimizers:
            _find_optimizers(optimizer, optimizers)
        groups: dict[int, tuple[str, dict[str, Any]]] = {}  # a wrapper shows its optimizer's
        for optimizer in optimizers.values():
            for index, group in enumerate(getattr(optimizer, "param_groups", ())):
                place = f"{type(optimizer).__name__}.param_groups[{index}]"
                groups.setdefault(id(group), (place, group))
        return list(groups.values())

    def _set_trainable(self, trainable: dict[str, bool]) -> None:
        for name, parameter in self._parameters():
            if trainable.get(name, parameter.requires_grad) != parameter.requires_grad:
                parameter.requires_grad_(trainable[name])

    def _parameters(self) -> Iterator[tuple[str, Tensor]]:
        for key, module in self._modules.items():
            for name, parameter in module.named_parameters():
                yield f"{key}/{name}", parameter


def _find_optimizers(optimizer: Any, found: dict[int, Any]) -> None:
    """With those that it holds, as a container of several does."""
    if id(optimizer) not in found:
        found[id(optimizer)] = optimizer
        for held in getattr(optimizer, "__dict__", {}).values():
            for item in held if isinstance(held, list | tuple) else [held]:
                if isinstance(item, Optimizer):
                    _find_optimizers(item, found)


def _is_plain(option: object) -> bool:
    """A number, or a pair of them like Adam's `betas`: what a schedule can change."""
    if type(option) is Tensor:
        return option.dim() == 0
    parts = option if type(option) is tuple else [option]
    return all(type(part) in (int, float) for part in parts)


def _shown(option: object) -> str:
    if isinstance(option, Tensor):
        return repr(option.tolist())
    return repr(tuple(option) if isinstance(option, list) else option)
