# KBRL learns to cross puddle world, refitting on a growing batch.
env: torchvfa/PuddleWorld-v0
trainer:
  max_steps: 20  # rounds, of 1,000 steps each
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    exploration:
      class_path: torchvfa.Exploration
      init_args: {epsilon: 0.3}
    method:
      class_path: torchvfa.methods.KBRL
      init_args: {gamma: 0.99}
