# True online TD(λ) learns V for the swing-up task on a 15 × 15 grid, given its model.
env: torchvfa/SwingUp-v0
trainer:
  max_steps: 300  # rounds, of one episode each
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    exploration:
      class_path: torchvfa.Exploration
      init_args: {epsilon: 0.0}
    method:
      class_path: torchvfa.methods.TD
      init_args:
        gamma: 0.9
        lam: 0.7
        step_size: 0.2
        features:
          class_path: torchvfa.nn.RBFGrid
          init_args: {low: [-3.141592653589793, -10], high: [3.141592653589793, 10], points: 15}
        model: {class_path: torchvfa.envs.SwingUpModel}
