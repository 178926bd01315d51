"""The slide's update in torch. On the stock engine, FastDQN uses it for the squared loss and for Double DQN."""

import statistics

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import TrainFreq
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.dqn import DQN
from torch.nn import functional


class TorchDQN(DQN):
    """SB3's DQN, with a choice of loss (`loss`) and of TD target (`double`)."""

    loss = "huber"  # or "squared"
    double = False

    # The types of these attributes once the model is built and has an env.
    env: VecEnv
    replay_buffer: ReplayBuffer
    train_freq: TrainFreq  # type: ignore[assignment]
    _last_obs: np.ndarray

    def _update_network(self, batch_size: int) -> float:
        """Take one gradient step on a sampled mini-batch. Return the loss."""
        batch = self.replay_buffer.sample(batch_size, env=self.get_vec_normalize_env())
        discount = self.gamma if batch.discounts is None else batch.discounts  # or gamma^n

        with torch.no_grad():  # y = r + gamma max Q_target(s', a'), or y = r if the episode terminated
            next_q = self.q_net_target(batch.next_observations)
            selection_q = self.q_net(batch.next_observations) if self.double else next_q  # Double DQN
            next_value = next_q.gather(1, selection_q.argmax(dim=1, keepdim=True))
            td_target = batch.rewards + (1 - batch.dones) * discount * next_value

        q = self.q_net(batch.observations).gather(1, batch.actions.long())  # Q(s, a)
        loss_function = functional.mse_loss if self.loss == "squared" else functional.smooth_l1_loss
        loss = loss_function(q, td_target)

        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return loss.item()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run `gradient_steps` updates. With the Huber loss and without Double DQN, use SB3's implementation."""
        if self.loss == "huber" and not self.double:
            return super().train(gradient_steps, batch_size)
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses = [self._update_network(batch_size) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", statistics.fmean(losses))
