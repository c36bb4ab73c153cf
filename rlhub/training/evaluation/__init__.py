"""How good a policy is: roll-outs, validation losses, fitted Q evaluation and scores over seeds."""
