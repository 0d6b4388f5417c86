"""Prints the sizes of one camera's images on the dashboard. Usage: CAMERA"""

import asyncio
import json
import sys

import aiohttp
import cv2
import numpy as np


async def read_image_sizes(camera):
    sizes = {}
    async with aiohttp.ClientSession() as session:
        websocket = await session.ws_connect(
            "http://127.0.0.1:8080/api/live", protocols=["flowprofile"]
        )
        while len(sizes) < 2:
            await websocket.send_json([camera])
            response = await websocket.receive_bytes()
            offset = 4 + int.from_bytes(response[:4], "big")
            for _, part, _, length in json.loads(response[4:offset])["parts"]:
                if length:
                    jpeg = np.frombuffer(response, np.uint8, length, offset)
                    sizes[part] = cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE).shape
                offset += length
    return sizes


print(json.dumps(asyncio.run(asyncio.wait_for(read_image_sizes(sys.argv[1]), 120))))
