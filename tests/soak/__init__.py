"""Real faults on a real job, which must end with the weights and losses of one plain process."""
