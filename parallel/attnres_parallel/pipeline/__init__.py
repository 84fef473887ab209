"""Pipeline parallelism: a plan of hops, a schedule of actions, and the executor that runs them."""
