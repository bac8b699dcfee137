"""From a traced graph to steps over planned memory, for any device."""
