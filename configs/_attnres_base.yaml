# What every command starts from. `attnres train --cfg job` prints the result, with all keys.
defaults:
  - attnres_defaults # the default of each key, from the dataclasses
  - model: tiny
  - residual: block
  - optim: muon
  - parallel: default
  - data: default
  - experiment: null
  - _self_
