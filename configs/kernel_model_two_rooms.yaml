# The kernel model evaluates random play in two rooms. TensorBoard shows its value, reward error and transition error.
env: torchvfa/TwoRooms-v0
trainer:
  max_steps: 4
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    round_steps: 1000
    method:
      class_path: torchvfa.methods.KernelModel
      init_args:
        gamma: 0.9
