"""The front end's handling of prompts, images and videos."""
