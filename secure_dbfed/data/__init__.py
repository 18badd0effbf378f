"""Reading users' data and preparing it as model inputs."""
