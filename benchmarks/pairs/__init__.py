"""A producer and a consumer in two processes, for each way of moving bytes.

Each module here has two classes, made from the work, a channel to the other process, and the module's own options.
`Producer.prepare` makes a round's bytes and `Producer.serve` does its part of the transfer, if it has one.
`Consumer.fetch` is what is timed, and `Consumer.check` compares the bytes afterwards.
"""
