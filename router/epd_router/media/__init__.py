"""This package fetches a request's images, video and audio, checks their sizes and gives each item its id."""
