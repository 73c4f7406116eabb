"""RabbitMQ, on replicated quorum queues with publisher confirms."""
