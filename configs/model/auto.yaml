# The architecture of model.source, or else of checkpoint.init_from. Keys that you set still win.
_auto_: true
