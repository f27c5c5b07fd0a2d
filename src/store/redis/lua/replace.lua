-- The commonest write, at a tenth less of the server's time than `write.lua`: a string that starts
-- with ARGV[1] gets a new head and no lease. ARGV[2] is its new start, ARGV[3] the head and
-- ARGV[4] its life. It returns 0 for any other key, and changes nothing.

local NO_LEASE = 2 ^ 50
local value = redis.pcall('GET', KEYS[1])
if type(value) ~= 'string' or #value <= 37 or value:sub(1, 9) ~= ARGV[1] then
  return 0
end
local began, margin, sum = struct.unpack('>ddd', value, 10)
local expiry = redis.call('PEXPIRETIME', KEYS[1])
if sum ~= began + margin + 1 or expiry < 0 then
  return 0
elseif began < 0 then
  began = expiry + began
end
local rest = struct.pack('>dddI4c1', began, NO_LEASE, began + NO_LEASE + 1, 0, '-')
redis.call('SET', KEYS[1], ARGV[2] .. rest .. ARGV[3], 'PX', ARGV[4])
return 1
