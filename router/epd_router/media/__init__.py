"""The images, video and audio of a request: finding, fetching and naming them, and what encoders made of them."""
