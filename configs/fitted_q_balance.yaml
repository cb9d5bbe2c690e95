# Fitted Q-iteration learns to balance the pendulum from about 1,000 random episodes.
env: torchvfa/Balance-v0
trainer:
  max_steps: 1  # rounds, of one fit each
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    grow: false
    round_steps: 8600
    method:
      class_path: torchvfa.methods.FittedQ
      init_args:
        gamma: 0.95
        n_actions: 3
        features: {class_path: torchvfa.envs.BalanceFeatures}
