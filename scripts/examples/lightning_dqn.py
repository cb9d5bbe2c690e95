"""A DQN written as an ordinary LightningModule, whose RBF layer starts empty and is grown by a callback."""

import argparse
import copy

import lightning
import torch
from torch import Tensor, nn

from torchvfa import Transitions, collect
from torchvfa.methods import refit_last_layer
from torchvfa.nn import AdaptiveRBF
from torchvfa.training import AdaptLayer

ENV, GAMMA, EPSILON = "Acrobot-v1", 0.99, 0.15
ROUND, STEPS_A_ROUND, BATCH = 1000, 100, 128  # an epoch is a round: gradient steps, then new transitions


class DQN(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Sequential(AdaptiveRBF(6, 256), nn.Linear(256, 3))
        self.q[0].requires_grad_(False)  # the callback places the units; leave this out to let gradients move them
        self.q_target = copy.deepcopy(self.q).requires_grad_(False)
        self.replay = collect(ENV, steps=ROUND, seed=0)

    def train_dataloader(self) -> range:
        return range(STEPS_A_ROUND)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.q.parameters(), lr=3e-4)

    def training_step(self, _: int) -> dict[str, Tensor]:
        batch = self.replay[torch.randint(len(self.replay), (BATCH,))]
        state = batch.state.float()
        target = batch.reward + batch.discount(GAMMA) * self.q_target(batch.next_state.float()).amax(1)
        errors = nn.functional.one_hot(batch.action, 3) * (target[:, None].float() - self.q(state))
        return {"loss": errors.square().sum(1).mean(), "inputs": state, "errors": errors}

    def on_train_batch_end(self, *_: object) -> None:
        with torch.no_grad():
            for lagged, current in zip(self.q_target.parameters(), self.q.parameters(), strict=True):
                lagged.lerp_(current, 0.2)

    def on_train_epoch_end(self) -> None:
        refit_last_layer(self.q, self.replay, gamma=GAMMA, sweeps=20, prior=0.3, shared=100, target=self.q_target)
        fresh = collect(ENV, self.explore, steps=ROUND, seed=self.current_epoch + 1)
        self.replay = Transitions.cat([self.replay, fresh])
        episodes = len(fresh.episode.unique())
        print(f"{len(self.replay):,} steps: {ROUND / episodes:.0f} steps an episode, {self.q[0].n_active} units")

    @torch.no_grad()
    def explore(self, state: Tensor) -> Tensor:
        """The ε-greedy policy's probabilities."""
        return (1 - EPSILON) * nn.functional.one_hot(self.q(state.float()).argmax(1), 3) + EPSILON / 3


def main(rounds: int) -> DQN:
    lightning.seed_everything(0, verbose=False)
    module = DQN()
    trainer = lightning.Trainer(
        max_epochs=rounds,
        accelerator="cpu",
        callbacks=[AdaptLayer("q", target="q_target", every=50)],
        default_root_dir="logs/lightning_dqn",
        enable_progress_bar=False,
    )
    trainer.fit(module)
    return module


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    torch.set_num_threads(1)
    main(parser.parse_args().rounds)
