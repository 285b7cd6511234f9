"""The driver's connection to its workers: command queues, tokens and flow control. It knows no tensors."""
