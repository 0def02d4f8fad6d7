"""Whether bytes really cross between the engines, from requests and from canaries."""
