"""What `load` makes of its arguments where the source is a pack."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from tunebench.backends.base import Candidate
from tunebench.devices.cards import Card
from tunebench.devices.compiler import Precompiled
from tunebench.devices.opening import open_device
from tunebench.errors import ConfigError, PlanError
from tunebench.frontends.network import Task
from tunebench.packs.index import kernel_code
from tunebench.packs.network import PackNetwork
from tunebench.plan.file import MIXED, Plan
from tunebench.plan.fingerprint import Fingerprint
from tunebench.runtime.load_options import LoadOptions
from tunebench.runtime.ort import ONNX_RUNTIME
from tunebench.runtime.program import OpenBackends
from tunebench.runtime.sizes import LoadedPlan


def refuse_others(
    pack: PackNetwork, plan: object, task: Task, architecture: str | None, backend: str | None
) -> None:
    """The arguments that ask for another model, plan or engine than was packed."""
    others = {
        "plan": plan is not None,
        "task": task not in ("auto", pack.task),
        "architecture": architecture is not None,
        "backend": backend == ONNX_RUNTIME or (backend == "library" and pack.index.driver_only),
    }
    if name := next(filter(others.get, others), None):
        raise ConfigError(
            f"{pack.checkpoint.origin} is a pack, so its {name} was settled by `tunebench pack`. "
            f"Remove `{name}`."
        )


def with_other_sizes(plans: list[LoadedPlan], pack: PackNetwork) -> list[LoadedPlan]:
    """Also those that were packed and not tuned, so that text is packed up to their lengths."""
    lead, tuned = plans[0], {each.workload for each in plans}
    others = (w for w, each in pack.stored.items() if not (w in tuned or w.tokens or each.resizes))
    return [*plans, *(replace(lead, workload=each, tuned={}) for each in others)]


@dataclass(frozen=True)
class PackOptions(LoadOptions):
    precompiled: Precompiled
    same_code: bool
    """Whether this tunebench has the kernels of the one that packed it."""

    @classmethod
    def of(cls, pack: PackNetwork, asked: LoadOptions) -> Self:
        if (packed := pack.index.math) and asked.math not in (None, packed):
            raise PlanError(
                f"{pack.checkpoint.origin} was packed for {packed} alone, not for {asked.math}. "
                "Remove `math`, or pack the model again."
            )
        driver_only = asked.driver_only or pack.index.driver_only
        others = asked.strict, asked.plugins, asked.workload
        same_code = pack.index.kernel_code == kernel_code()
        return cls(packed or asked.math, driver_only, *others, pack.precompiled, same_code)

    def require_math(self, plan: Plan) -> None:
        """Another than the plan's could meet weights that were rounded for those."""
        if self.math not in (None, MIXED, *plan.maths):
            raise PlanError(
                f"{self.precompiled.origin} has no plan in {self.math} for {plan.host.title}. "
                f"Choose from {', '.join(plan.maths)}."
            )

    def open_backends(self, card: Card | None, tier: str, allowed: list[str]) -> OpenBackends:
        device = open_device(card, tier, guest=True, precompiled=self.precompiled)

        def has_code(candidate: Candidate) -> bool:
            return card is None or self.precompiled.serves(candidate.kernels, card.target(tier))

        return OpenBackends(device, allowed, has_code=has_code, refits_products=False)

    def machine_fields(self, card: Card | None, tier: str, used: Collection[str]) -> Fingerprint:
        """Our kernels are compiled already, so this machine's NVRTC counts for nothing."""
        fields = super().machine_fields(card, tier, set(used) - {"cuda"})
        return {name: value for name, value in fields.items() if name != "nvrtc"}

    def model_fields(self, *about: Any) -> Fingerprint:
        """`tunebench pack` has compared them, and only another tunebench has other kernels."""
        return {} if self.same_code else super().model_fields(*about)
