# attnres train -cn examples/extending/mine.yaml 'data.paths=[data/corpus]' run.dir=runs/mine
residual:
  _target_: mine.Shortcut
  first_scale: 0.1
model:
  mlp: squared_relu
  custom:
    squared_relu:
      _target_: mine.SquaredReLU
      expansion: 2
optim:
  _target_: mine.Momentum
  beta: 0.9
  lr: 0.05
callbacks:
  patience:
    _target_: mine.Patience
    validations: 3
