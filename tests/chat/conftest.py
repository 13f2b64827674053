from scripted_fixtures import *  # noqa: F403
