# KLSPI learns to balance the pendulum from one batch of random play.
env: torchvfa/Balance-v0
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    grow: false
    round_steps: 2000
    method:
      class_path: torchvfa.methods.KLSPI
      init_args:
        gamma: 0.95
