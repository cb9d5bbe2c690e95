# GPRL plans the swing-up in a model that it learns from 500 random steps.
env: torchvfa/SwingUp-v0
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    grow: false
    round_steps: 500
    method:
      class_path: torchvfa.methods.GPRL
      init_args:
        gamma: 0.95
