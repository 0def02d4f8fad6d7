"""The images, video and audio of a request: finding them, fetching them and naming them."""
