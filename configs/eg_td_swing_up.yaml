# Equi-gradient TD(λ) learns V for the swing-up task, given its model and its symmetry.
env: torchvfa/SwingUp-v0
trainer:
  max_steps: 100  # rounds, of one episode each
model:
  class_path: torchvfa.training.TrajectoryTD
  init_args:
    method:
      class_path: torchvfa.methods.EquiGradientTD
      init_args:
        gamma: 0.9
        lam_halflife: 8
        periods: [6.283185307179586, null]
        model: {class_path: torchvfa.envs.SwingUpModel}
        symmetry: {class_path: torchvfa.envs.SwingUpSymmetry}
