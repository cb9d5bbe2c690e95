# The default agent on Discrete observations, where it keeps a table. Its detours lower policy/return, so watch the greedy one.
env: FrozenLake-v1
steps: 10000
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    evaluate_every: 2
    method:
      class_path: torchvfa.methods.AdaptiveQ
