"""What the tiers share of Flower: messages, the aggregator that both strategies are, and adapters."""
