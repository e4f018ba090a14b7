apiVersion: v2
name: bot
description: A team's own chart for its model. Its values stand for what Git holds.
version: 1.0.0
