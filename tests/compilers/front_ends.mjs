// For each WGSL file named, prints a line of JSON: Tint's verdict, and naga's MSL.
// The first arguments are the folder that holds node_modules, and the limit on shared memory.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [folder, sharedBytes, ...paths] = process.argv.slice(2);
const load = (file) => import(pathToFileURL(`${folder}/node_modules/${file}`));
const naga = await load("naga-wasm/dist/node.js");
const dawn = (await load("webgpu/index.js")).create(["backend=vulkan"]);
const adapter = await dawn.requestAdapter();
const device = await adapter.requestDevice({
  requiredFeatures: ["subgroups"],
  // wgpu checks the other limits itself, but not this one.
  requiredLimits: {
    maxComputeWorkgroupStorageSize: Number(sharedBytes),
    maxComputeInvocationsPerWorkgroup: adapter.limits.maxComputeInvocationsPerWorkgroup,
    maxComputeWorkgroupSizeX: adapter.limits.maxComputeWorkgroupSizeX,
    maxStorageBuffersPerShaderStage: adapter.limits.maxStorageBuffersPerShaderStage,
  },
});

async function tintErrors(source) {
  // wgpu refuses this directive, and Tint needs it. It shares a line to keep the numbers.
  const code = (/\bsubgroup([A-Z]|_)/.test(source) ? "enable subgroups; " : "") + source;
  device.pushErrorScope("validation");
  device.createComputePipeline({
    layout: "auto",
    compute: { module: device.createShaderModule({ code }) },
  });
  return (await device.popErrorScope())?.message ?? "";
}

for (const path of paths) {
  const source = readFileSync(path, "utf8");
  const result = { tint: await tintErrors(source), naga: "", msl: "" };
  try {
    result.msl = naga.translate({ from: "wgsl", source, to: "msl", options: { langVersion: [2, 4] } });
  } catch (error) {
    result.naga = error.formatted ?? String(error);
  }
  console.log(JSON.stringify(result));
}
// Dawn keeps the process alive, and a pipe may not have taken all the lines yet.
process.stdout.write("", () => process.exit(0));
