# BEBF builds features for the value of random play in puddle world, from a growing batch.
env: torchvfa/PuddleWorld-v0
trainer:
  max_steps: 5  # rounds
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    round_steps: 2000
    method:
      class_path: torchvfa.methods.BEBF
      init_args: {gamma: 0.9}
