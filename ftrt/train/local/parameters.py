"""Which parameters LocalSGD and DiLoCo synchronise, and the checks that none is left out."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ftrt._torch import fsdp
from ftrt.ckpt.dtensor import is_dtensor, local
from ftrt.errors import ConfigError, StateMismatch


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def require_plain_optimizer(name: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"{name} must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if any(kind.__module__ == "ftrt.train.optimizer" for kind in type(optimizer).__mro__):
        raise ConfigError(f"{name} must be the plain optimizer: remove ftrt.Optimizer around it")


class SyncedParameters:
    def __init__(self, modules: Sequence[nn.Module], optimizer: Optimizer) -> None:
        """Frozen parameters are left out. A tied one belongs to the first module that has it."""
        self._modules, self.optimizer = modules, optimizer
        sharded = (part for module in modules for part in fsdp.sharded_modules(module))
        self._fsdp_groups = fsdp.groups_of(*sharded)
        self.reshard()
        self.by_module: list[list[nn.Parameter]] = []
        self.names: dict[int, str] = {}
        """By the parameter's id."""
        for index, module in enumerate(modules):
            own = []
            for name, parameter in module.named_parameters():
                if parameter.requires_grad and id(parameter) not in self.names:
                    self.names[id(parameter)] = name
                    own.append(parameter)
            if not own:
                which = "the model" if len(modules) == 1 else f"fragment {index}"
                raise ConfigError(f"{which} has no trainable parameters of its own")
            self.by_module.append(own)
        self.all = [parameter for own in self.by_module for parameter in own]
        parts = (part for module in modules for part in module.modules())
        ddps = (part for part in parts if isinstance(part, DistributedDataParallel))
        in_ddp = {id(parameter) for ddp in ddps for parameter in ddp.parameters()}
        self.rank_local = [p for p in self.all if not is_dtensor(p) and id(p) not in in_ddp]
        """Those that nothing visible here ties to the replica's other ranks."""
        if (stray := self._stray()) is not None:
            which = "the model" if len(modules) == 1 else "any fragment"
            raise ConfigError(
                f"the optimizer trains a parameter of shape {list(stray.shape)} that is not in "
                f"{which}, so the replicas would drift apart: add the module that holds it"
            )

    def reshard(self) -> None:
        fsdp.reshard(self._fsdp_groups)

    def save_model(self) -> dict[str, Tensor]:
        """Not by `state_dict`, since a fragment may not be able to load the keys that it saves."""
        tensors = {}
        for index, module in enumerate(self._modules):
            persistent = {id(value) for value in module.state_dict(keep_vars=True).values()}
            buffers = [(name, b) for name, b in module.named_buffers() if id(b) in persistent]
            for name, tensor in (*module.named_parameters(), *buffers):
                tensors[f"{index}.{name}"] = tensor.detach()
        return tensors

    def load_model(self, theirs: Mapping[str, Tensor]) -> None:
        own = self.save_model()
        if odd := sorted(own.keys() ^ theirs.keys()):
            raise StateMismatch(f"only one of the job's model and this one has {odd[:3]}")
        for name, tensor in own.items():
            local(tensor).copy_(local(theirs[name]))

    def require_unchanged(self) -> None:
        if (stray := self._stray()) is not None:
            raise RuntimeError(
                f"a parameter of shape {list(stray.shape)} was frozen or absent at construction "
                "and is trained now, so it would never be synchronised: construct LocalSGD or "
                "DiLoCo while it is trainable, and freeze it afterwards"
            )

    def _stray(self) -> Tensor | None:
        trained = (parameter for parameter in held_by(self.optimizer) if parameter.requires_grad)
        return next((parameter for parameter in trained if id(parameter) not in self.names), None)
