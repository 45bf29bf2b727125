"""The engines that an agent can be given in place of the orchestrator."""
