# Policy iteration with Bellman residual minimisation, on a growing batch of a deterministic task.
env: torchvfa/SwingUp-v0
trainer:
  max_steps: 15  # rounds, of one fit each
model:
  class_path: torchvfa.training.PolicyIteration
  init_args:
    round_steps: 400
    method:
      class_path: torchvfa.methods.BRM
      init_args:
        n_actions: 3
        ridge: 1.0e-6
        gamma: 0.9
        features:
          class_path: torchvfa.nn.RBFGrid
          init_args: {low: [-3.15, -10], high: [3.15, 10], points: [3, 6, 12]}
