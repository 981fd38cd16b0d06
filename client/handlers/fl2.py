"""FedMatch trains as any method does. Its loss reads the request's arrays, and shares the signature."""

from fewfed.client.handlers.fedavg import train

train_with_peers = train
