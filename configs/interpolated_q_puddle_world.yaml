# Interpolation-based Q-learning crosses puddle world, learning online and placing its own basis points.
env: torchvfa/PuddleWorld-v0
trainer:
  max_steps: 300  # rounds
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    round_steps: 200
    method:
      class_path: torchvfa.methods.InterpolatedQ
      init_args: {gamma: 0.99, max_points: 400}
