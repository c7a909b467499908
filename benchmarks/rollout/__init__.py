"""The closed-loop benchmark: how dataset timing and runtime affect a policy that acts on pixels."""
