# Four streams with learned, input-dependent, doubly stochastic mixing.
name: mhc
