apiVersion: v2
name: ip-masq
description: Decides, for each pod, which destinations see its own address and which the node's
type: application
version: 0.3.0
appVersion: 0.3.0
annotations:
  license: Apache-2.0
