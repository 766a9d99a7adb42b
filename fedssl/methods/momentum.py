"""The base class of the methods that learn from a slowly moving target network.

A visit is one client's training in one round.
"""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedssl.data import Batch, DataSpec
from fedssl.methods.base import Method
from fedssl.models.freezing import copy_beside
from fedssl.options.limits import Share

TargetState = Literal["local", "reset", "shared"]


class MomentumMethod(Method):
    """A method with a `target` network, the moving average of its encoder and projector.

    Args:
        target_momentum: The share of the target's weights that each step keeps.
        target_state: Who holds the target in a federation. With local, each client keeps its own.
            With reset, each visit copies it from the global model. With shared, it is averaged like
            the other weights. null is the method's default, and auto is too, except that it turns
            local into reset if a client misses most rounds.
    """

    client_local: tuple[str, ...] = ("target",)
    default_target_state: ClassVar[TargetState] = "local"
    # The target's (V N) x D float32 projections of this step's V views of N images.
    target_outputs: Tensor

    def __init__(
        self,
        target_momentum: Share[float] = 0.99,
        target_state: TargetState | Literal["auto"] | None = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.target_momentum = target_momentum
        self._follows_visits = target_state == "auto" and self.default_target_state == "local"
        self.target_state = self.default_target_state
        if target_state and target_state != "auto":
            self.target_state = target_state
        if self.target_state != self.default_target_state:
            others = tuple(name for name in self.client_local if name != "target")
            self.client_local = others if self.target_state == "shared" else ("target", *others)

    def expect_visits(self, are_rare: bool) -> None:
        """Settles `target_state="auto"`, given whether a client sits out most rounds.

        If so, the target is reset at each visit, as a client's own would hardly move.
        """
        if self._follows_visits:
            self.target_state = "reset" if are_rare else "local"

    def build(self, spec: DataSpec) -> None:
        super().build(spec)
        self.target = copy_beside(self.online()).requires_grad_(False)

    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            self.target_outputs = self.target(batch.views.flatten(0, 1)).float()
        return super().loss(batch)

    def reset_target(self) -> None:
        """Copies the weights of the encoder and the projector into the target."""
        self.target.load_state_dict(self.online().state_dict())

    def on_first_visit(self) -> None:
        if self.target_state != "shared":
            self.reset_target()

    def on_train_start(self) -> None:
        if self.target_state == "reset" and self.context.progress is not None:
            self.reset_target()

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        """Moves each weight of the target towards that of the trained network."""
        pairs = zip(self.target.parameters(), self.online().parameters(), strict=True)
        # The two networks share their frozen parameters, which must not be scaled.
        moving = [(target, online) for target, online in pairs if target is not online]
        target, online = zip(*moving, strict=True)
        torch._foreach_mul_(target, self.target_momentum)
        torch._foreach_add_(target, online, alpha=1.0 - self.target_momentum)
