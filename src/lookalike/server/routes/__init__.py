"""The routes, by what they are about. Each hands its request to a part of the service, on a worker."""
