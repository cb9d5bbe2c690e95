# Value pursuit learns to swing up, refitting on a growing batch.
env: torchvfa/SwingUp-v0
trainer:
  max_steps: 5  # rounds, of 1,000 steps each
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    method:
      class_path: torchvfa.methods.ValuePursuit
      init_args: {gamma: 0.95}
