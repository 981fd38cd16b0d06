# A server and one device, which is too few for masks. docs/fleets.md has the commands.
x-fewfed: &fewfed
  build: { context: ../.., dockerfile: examples/docker/Dockerfile }
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *fewfed
    command:
      - sh
      - -ec
      - |
        [ -d fleet ] || fewfed fleet init fleet --address "$$ADDRESS"
        [ -f fleet/devices/device-1.json ] ||
          fewfed fleet add fleet device-1 --board pi4 --data /data/train.csv --out /home/fewfed/kits/device-1.tar.gz
        exec fewfed fleet up fleet
    environment: { ADDRESS: "${FEWFED_ADDRESS:-server:9092}" }
    ports: ["9092:9092"] # never the control port
    volumes: ["server:/home/fewfed", "kits:/home/fewfed/kits", "./recipe.toml:/recipe.toml:ro"]

  device:
    <<: *fewfed
    depends_on: [server]
    command:
      - sh
      - -ec
      - |
        until [ -f kits/device-1.tar.gz ]; do sleep 1; done
        tar -xzf kits/device-1.tar.gz -C /tmp
        /tmp/fewfed-kit/install.sh --prefix installed --environment /opt/env
        # The image's code, since the kit's is only as new as the first build.
        exec fewfed device up installed/device --allow-clear
    volumes: ["device:/home/fewfed", "kits:/home/fewfed/kits:ro", "${FEWFED_DATA:-../demo}:/data:ro"]

volumes: { server: {}, device: {}, kits: {} }
